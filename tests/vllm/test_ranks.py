"""Data and tensor parallelism, on a tiny random model whose text depends on the whole prompt."""

import harness
import pytest
from harness import outcome, story

pytestmark = pytest.mark.only.with_args(harness.is_newest)

DP2 = "-dp 2 --api-server-count 1 --distributed-executor-backend uni"


@pytest.mark.parametrize(
    ("mode", "prefill", "decode", "pairs"),
    [("read", DP2, "-tp 2", 2), ("write", DP2, DP2, 4)],
    ids=["read-dp2-tp2", "write-dp2-dp2"],
)
def test_every_rank_answers_as_a_plain_instance(
    release, moe, tmp_path, mode, prefill, decode, pairs
):
    flags = (
        "--model",
        moe,
        "--reference",
        f"--prefill-args={prefill}",
        f"--decode-args={decode}",
    )
    with harness.fleet(tmp_path, release, mode, *flags, port=21500) as fleet:
        for prompt in (story() for _ in range(4)):
            wanted = outcome(fleet.references[0].complete(prompt=prompt))
            assert outcome(fleet.complete(prompt=prompt)) == wanted
        assert fleet.moved() > 0
        assert f"{pairs} sound, 0 broken" in fleet.cli("verify", "--tolerance=0.01").stdout
