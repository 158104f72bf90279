"""Runs an optimiser step's rows in as many passes as memory needs, at the cost of their distinct tokens.

A call of `Rollouts` goes through these files in order. The trainers in `integrations/` make their own rows and losses,
and use the rest.

    rollouts.py   the user's methods, and the whole step's counts and metrics
    given.py      checks the constructor's arguments
    rows.py       `Row`: a sequence with all that belongs to it
    runner.py     moves the rows between ranks, and makes the passes
    planner.py    says which passes those are; plan_report.py prints them for `explain`
    layout.py     turns a pass's rows into a batch, and finds its tree
    forward.py    calls the model on that batch, as `completion_forward` does on the user's
    scoring.py    takes log-probs or the loss from the pass's logits

`generation.py` has `generation_mode`.
"""
