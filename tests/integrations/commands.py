"""Fine-tuning tools, run through their own commands on a tiny model, with no network and no telemetry."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch
from downstream import WORDS, sentences, tokenizer
from safetensors.torch import load_file

MANUAL = Path(__file__).parents[2] / "docs" / "yaml.md"
BIN = Path(sys.executable).parent
_OFFLINE = (
    *("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"),
    *("AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "USE_HF"),  # the last keeps ms-swift from ModelScope
)


def from_the_manual(title, language):
    section = MANUAL.read_text().partition(f"\n## {title}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def prepare(folder):
    """Writes `llama/` and `data/train.jsonl`."""
    import transformers

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    tokens = dict(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, initializer_range=0.2)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens)).save_pretrained(folder / "llama")
    tokenizer().save_pretrained(folder / "llama")
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in sentences(0, 32)))
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch(folder, *command, fails=False, **variables):
    """Returns what it printed."""
    variables |= dict.fromkeys(_OFFLINE, "1") | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"HF_HOME": str(folder / "hf"), "MODELSCOPE_CACHE": str(folder / "ms"), "WANDB_MODE": "disabled"}
    variables |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=400)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on
            raise
    (folder / "last.log").write_text(output)
    assert bool(process.returncode) == fails, f"See {folder / 'last.log'}. {output[-6000:]}"
    return output


def outcome(checkpoint):
    """What a run has logged, and its weights."""
    rows = [row for row in json.loads((checkpoint / "trainer_state.json").read_text())["log_history"] if "loss" in row]
    logs = {key: torch.tensor([float(row[key]) for row in rows]) for key in ("loss", "grad_norm", "learning_rate")}
    assert len(rows) == 4 and logs["grad_norm"].min() > 0
    return logs | saved_weights(checkpoint)


def saved_weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def assert_pins_are_kept():
    """`make test-tools` lists the tool's packages before it installs halfstep."""
    before = (Path(sys.prefix) / "before-halfstep.txt").read_text().splitlines()
    now = subprocess.run([sys.executable, "-m", "pip", "freeze"], capture_output=True, text=True, check=True).stdout
    assert any(line.startswith("transformers==") for line in before) and "halfstep" in now
    assert set(before) - set(now.splitlines()) == set()
