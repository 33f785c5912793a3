"""Small tools: patches that can be undone, parts of tensors, uploads, and torch's private API."""
