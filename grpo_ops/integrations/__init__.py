"""Adapters for trainers. Each module imports its trainer, so none is imported here.

    trl.py           the drop-in `GRPOTrainer`, which collects a step's micro-batches
    trl_plan.py      runs them by one plan
    trl_calls.py     answers TRL's calls of the model where no plan applies
    verl.py          registers our engine
    verl_engine.py   runs each of verl's batches by one plan, with verl's own loss
    verl_batch.py    turns that batch into rows, and scores back into verl's outputs

TRL's RLOO and DPO trainers, and trainers that pack their rows, need no adapter: see `model/overrides.py` and
`sharing/packed_rows.py`.
"""
