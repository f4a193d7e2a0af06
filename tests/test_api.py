import inspect

import pytest

import bigtx
from bigtx.api import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_signature_has_every_option(name):
    parameters = inspect.signature(getattr(bigtx, name)).parameters
    assert list(parameters) == COMMANDS[name].arguments_type.get_parameter_names()


def test_misspelled_keyword_gets_suggestion():
    with pytest.raises(bigtx.InputError, match="Did you mean 'min_count'"):
        bigtx.run("in", "out", min_cuont=3)
