"""Options are declared once, and each class shows and takes its own."""

import inspect
import pydoc

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from goptim._state.options import DEFAULTS
from support import parameter, refused

CLASSES = pytest.mark.parametrize("cls", OPTIMIZERS.values(), ids=lambda cls: cls.__name__)


def weights():
    return [parameter(torch.ones(2, 2), 1)]


@CLASSES
def test_a_class_takes_the_options_that_it_shows(cls):
    shown = inspect.signature(cls).parameters
    assert all(one.kind is not one.VAR_KEYWORD for one in shown.values())
    for name, default in DEFAULTS._asdict().items():
        if name in shown:
            cls(weights(), **{name: shown[name].default})
            assert name not in cls._family.option_keys or shown[name].default == default
        else:
            with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
                cls(weights(), **{name: default})


@CLASSES
def test_a_misspelt_option_is_a_type_error(cls):
    with pytest.raises(TypeError, match="unexpected keyword argument 'roundnig'"):
        cls(weights(), roundnig="nearest")


def test_cpu_adam_hands_its_options_to_adam():
    assert goptim.CPUAdam(weights(), seed=3).seed == 3
    with pytest.raises(TypeError, match="unexpected keyword argument 'sede'"):
        goptim.CPUAdam(weights(), sede=3)


def test_help_shows_them():
    assert "rounding: str = 'auto'" in pydoc.render_doc(goptim.SGD.__init__)


@pytest.mark.parametrize(("name", "value"), [("rounding", "up"), ("seed", 0.5), ("state_dtype", torch.int32)])
def test_one_that_is_assigned_later_is_checked_by_the_step(name, value):
    optimizer = goptim.AdamW(weights())
    setattr(optimizer, name, value)
    with refused(optimizer, ValueError, f"Invalid {name}"):
        optimizer.step()
