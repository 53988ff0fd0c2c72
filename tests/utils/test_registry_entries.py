"""Name handling in `Registry`."""

from functools import partial

import pytest

from difnb.utils.registry import Registry


def test_membership_does_not_import_entry():
    assert "lazy" in Registry("function", {"lazy": "nonexistent_module:function"})


@pytest.mark.parametrize("entry", [lambda: 0, partial(max, 0)])
def test_anonymous_callable_requires_name(entry):
    registry = Registry("function", {})
    with pytest.raises(ValueError, match="name must be a non-empty string"):
        registry.register(entry)
    registry.register(entry, name="named")
    assert registry.find_name(entry) == "named"


def test_positional_name_is_rejected():
    with pytest.raises(TypeError, match="Pass a name as name="):
        Registry("function", {}).register("named")


@pytest.mark.parametrize("name", ["unknown", ["unhashable"]])
def test_unregistered_name_is_rejected(name):
    with pytest.raises(ValueError, match="is not registered"):
        Registry("function", {}).get_registered(name)
