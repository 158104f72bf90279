import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import grpo_ops
from tests.oracles import assert_near, dense_logits, random_case


def test_threads_that_score_different_rows_each_get_their_own():
    case, start = random_case(4, 60, frozen=True), threading.Barrier(4, timeout=60)
    logits, interval = grpo_ops.defer_logits(*case.head), sys.getswitchinterval()

    def score(sequence):
        start.wait()
        return torch.cat([rows.logsumexp(-1) for rows in logits[sequence].split(2)])

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            sequences = list(pool.map(score, range(4)))
    finally:
        sys.setswitchinterval(interval)
    expected = dense_logits(*case.double().head).logsumexp(-1)
    assert_near([torch.stack(sequences), logits.logsumexp(-1)], [expected, expected], 1e-6)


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
