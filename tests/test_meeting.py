"""Passes on one base share its blocks, and get what each would get alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from support import tiny, trained

import porting
from porting.forward import Products
from porting.forward.chores import Crew
from porting.forward.meeting import Meeting
from porting.processes import ProcessGroup
from porting.storage.file import LocalFile
from porting.tensors import Adapted, LazyTensor, Sum, WithDelta, Workers, raw_bytes, stored

INPUTS = torch.linspace(-1, 1, 18).view(3, 6)


@dataclass(frozen=True, eq=False, repr=False)
class Counted(LazyTensor):
    values: torch.Tensor
    reads: list

    def fill(self, start, out):
        self.reads.append(start)
        if self.values.isnan().any():
            raise OSError("the disk is gone")
        out.copy_(self.values[start[0] : start[0] + len(out)])


def matrix(*shape, value=None):
    values = torch.randn(shape) if value is None else torch.full(shape, value)
    return Counted(shape, torch.float32, values, [])


def run_passes(*routes):
    """Each route is a list of steps with a weight. Gives a future of each pass's products."""
    meeting = Meeting()

    def run(route, seat, leave):
        crew = Crew(Workers(None, 1), 1, ProcessGroup(), nullcontext())
        products = Products(torch.device("cpu"), partial(meeting.fill, seat, crew=crew), ProcessGroup(), id)
        with leave:
            return [meeting.move(seat, step) or products.linear(INPUTS, weight) for step, weight in route]

    leaves = [ExitStack() for _ in routes]
    seats = [leave.enter_context(meeting.seat(w for _, w in route)) for route, leave in zip(routes, leaves)]
    pool = ThreadPoolExecutor(len(routes))
    return [pool.submit(run, *arguments) for arguments in zip(routes, seats, leaves)]


def test_each_gets_its_own_product_from_one_read():
    base, first, second = matrix(4, 6), matrix(4, 6), matrix(4, 6)
    adapted = Adapted((4, 6), torch.float32, base, matrix(4, 2), matrix(2, 6), 0.5)
    weights = [Sum.of(adapted, first), base, adapted, Sum.of(base, second)]
    products = [running.result(20)[0] for running in run_passes(*([(0, weight)] for weight in weights))]
    assert len(base.reads) == 1
    for product, weight in zip(products, weights):
        torch.testing.assert_close(product, INPUTS @ weight.read().T)


def test_a_pass_that_shares_a_read_with_each_of_two_others_brings_them_together():
    base, delta = matrix(4, 6), matrix(4, 6)
    weights = [base, delta, WithDelta.of(base, delta)]
    products = [running.result(20)[0] for running in run_passes(*([(0, weight)] for weight in weights))]
    assert (len(base.reads), len(delta.reads)) == (1, 1)
    for product, values in zip(products, [base.values, delta.values, base.values + delta.values]):
        torch.testing.assert_close(product, INPUTS @ values.T)


def test_a_large_matrix_that_lies_by_columns_gives_the_same_product(tmp_path):
    columns = torch.randn(6, 30_000).bfloat16()
    (tmp_path / "data").write_bytes(raw_bytes(columns))
    weight = stored(LocalFile.at(tmp_path / "data"), 0, columns.dtype, columns.shape).transpose()
    (running,) = run_passes([(0, weight)])
    torch.testing.assert_close(running.result(20)[0], INPUTS @ columns.float())


def test_passes_that_take_other_routes_finish_and_meet_again():
    one, two, last = matrix(4, 6), matrix(4, 6), matrix(4, 6)
    routes = [(0, one), (0, two), (2, last)], [(0, two), (1, one), (2, last)]
    for route, running in zip(routes, run_passes(*routes)):
        for (_, weight), product in zip(route, running.result(20)):
            torch.testing.assert_close(product, INPUTS @ weight.values.T)
    assert len(last.reads) == 1


def test_a_failed_read_fails_all_that_met():
    broken = matrix(4, 6, value=torch.nan)
    for running in run_passes([(0, broken)], [(0, broken)]):
        with pytest.raises(OSError, match="the disk is gone"):
            running.result(20)


SHAPE = {"num_hidden_layers": 24, "hidden_size": 128, "intermediate_size": 384}


@pytest.fixture
def times_read(monkeypatch):
    """Of the weights in a folder. The output's are read while they are staged, in a folder of another name."""
    counts, read_into = [], LocalFile.read_into

    def counted(self, offset, buffer):
        counts.append((self.path, len(buffer)))
        read_into(self, offset, buffer)

    def times(folder, is_staged=False):
        read = sum(count for path, count in counts if (not path.exists() if is_staged else path.parent == folder))
        return read / (folder / "model.safetensors").stat().st_size

    monkeypatch.setattr(LocalFile, "read_into", counted)
    return times


def test_the_checks_read_an_adapters_base_and_the_output_once(times_read, tmp_path, out):
    tiny(**SHAPE).bfloat16().save_pretrained(tmp_path / "base")
    trained(tiny(**SHAPE), tmp_path / "lora", target_modules="all-linear")
    assert porting.port(tmp_path / "base", out, lora=tmp_path / "lora").logits_were_compared
    assert 2 <= times_read(tmp_path / "base") < 2.5  # once is the writer's
    assert 0.9 < times_read(out, is_staged=True) < 1.5


def test_the_checks_read_a_source_that_is_rounded_and_the_output_once(times_read, tmp_path, out):
    tiny(**SHAPE).save_pretrained(tmp_path / "source")
    report = porting.port(tmp_path / "source", out, dtype="bf16")
    assert "rounding" in [check.name for check in report.checks]
    assert 2 <= times_read(tmp_path / "source") < 2.5
    assert 0.9 < times_read(out, is_staged=True) < 1.5
