import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import grpo_ops
from tests.oracles import assert_near, dense_logits, random_case


def test_threads_that_score_different_rows_each_get_their_own(monkeypatch):
    case, stack, meeting = random_case(4, frozen=True), torch.stack, threading.Barrier(4)

    def stack_together(tensors, *args, **kwargs):
        """Holds each thread between choosing its places in the memo and filling them, if nothing keeps them apart."""
        if len(tensors) == 2 and tensors[0].is_floating_point():
            with contextlib.suppress(threading.BrokenBarrierError):
                meeting.wait(0.5)
        return stack(tensors, *args, **kwargs)

    logits = grpo_ops.defer_logits(*case.head)
    monkeypatch.setattr(torch, "stack", stack_together)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: logits[row].logsumexp(-1), range(4)))
    expected = dense_logits(*case.double().head).logsumexp(-1)
    assert_near([stack(rows), logits.logsumexp(-1)], [expected, expected], 1e-6)


IN_THREADS = """
import threading, torch, grpo_ops

def use():
    print(type(torch.nn.functional.softsign(grpo_ops.defer_logits(torch.ones(3, 4), torch.ones(7, 4)))).__name__)

for _ in range(20):
    (thread := threading.Thread(target=use)).start()
    thread.join()
"""


@pytest.mark.slow
def test_a_process_outlives_the_first_thread_to_follow_a_function_without_a_rule():
    assert subprocess.check_output([sys.executable, "-c", IN_THREADS], text=True).split() == ["DeferredLogits"] * 20
