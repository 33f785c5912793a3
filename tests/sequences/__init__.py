"""Random sequences of calls, over random settings on 1 to 3 ranks, against plain PyTorch.

    pytest tests/sequences                          # the sample that `make test` runs
    HALFSTEP_SEEDS=0:5000 pytest tests/sequences    # a range of seeds
    HALFSTEP_SEEDS=1234 pytest tests/sequences      # one seed
    HALFSTEP_SEEDS=0:99 pytest tests/sequences -k cuda    # those of a range that run on a GPU, real or pretend

`test_sequences.py` draws every setting, and judges by an oracle. `test_twin.py` keeps the defaults, and runs the same
script without halfstep beside it, in DDP on several ranks. Name either file to run it alone.

A seed decides the world, the settings and every action. Each rank draws the same numbers and keeps an oracle of the
whole world, so a draw must never depend on the rank, or on an answer that ranks may differ in.

| File          | Its job                                               | Edit it to add                     |
|---------------|-------------------------------------------------------|------------------------------------|
| `settings.py` | Draws the wrapper's options and the stock optimizers  | an option or an optimizer          |
| `model.py`    | A model whose gradients are dictated and exact        | a kind of layer                    |
| `oracle.py`   | What the manual promises, without halfstep            | what an option or a call changes   |
| `actions.py`  | Each does one thing to the wrapper and to the oracle  | a call                             |
| `edits.py`    | Actions that edit and cast weights, and undo that     | a route to the weights             |
| `failures.py` | Actions in which ranks raise, skip or get a signal    | a place to fail                    |
| `rounds.py`   | The oracle of what has been sent to other ranks       | a rule of the contract among ranks |
| `weights.py`  | The oracle of one weight and its master               | what an edit does to a master      |
| `formats.py`  | Bounds what packed moments and bf16 sums round away   | a narrow format                    |
| `checks.py`   | Compares the two, and derives the tolerances          | the error that an option may cause |
| `trial.py`    | Holds the two sides of a sequence                     |                                    |
| `habits.py`   | Each does one thing to both twins                     | a habit of plain scripts           |
| `twins.py`    | The twins, their model, and their tolerances          | a kind of layer                    |
| `running.py`  | Deals seeds out to jobs, and keeps the journal        |                                    |
"""
