"""The generic checks, on every sample of every built-in operator."""

import pytest

import ophost
from ophost.testing import all_samples, check_op

BUILT_IN = ophost.Host(plugins=["ophost"])
with BUILT_IN:
    SAMPLES = list(all_samples())


@pytest.mark.parametrize("op, sample", SAMPLES, ids=str)
def test_operator_contract(op, sample):
    with BUILT_IN:
        check_op(op, sample)


def test_every_family_loads():
    assert BUILT_IN.failures == []


def test_every_operator_has_samples_and_documentation():
    described = [BUILT_IN.describe(name) for name in BUILT_IN.operators()]
    assert {each.name for each in described} == {op for op, _ in SAMPLES}
    assert [each.name for each in described if not each.doc] == []
    fields = [(each.name, field) for each in described for field in each.cls.fields().values()]
    assert [(name, field.name) for name, field in fields if not field.param.doc] == []
