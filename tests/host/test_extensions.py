"""Iterators, KVStores and devices, as plugins declare them and a host finds them."""

import collections
import types

import pytest

from ophost import ContractError, Device, Host, Iterator, KVStore, PluginError

HOOKS = {Iterator: "ophost_iterators", KVStore: "ophost_kvstores", Device: "ophost_devices"}
each_kind = pytest.mark.parametrize("kind", HOOKS)


def plugin(name, *declarations):
    module = types.ModuleType(name)
    setattr(module, HOOKS[type(declarations[0])], lambda: declarations)
    return module


@each_kind
def test_a_target_is_imported_only_when_it_is_found(kind):
    host = Host([plugin("acme", kind("good", "collections:deque"), kind("bad", "absent:Thing"))])
    assert host.provided(kind) == ["bad", "good"]
    assert not host.failures
    assert host.find(kind, "good") is collections.deque
    with pytest.raises(PluginError, match=r"'bad' of 'acme' failed to load.*absent"):
        host.find(kind, "bad")


@each_kind
def test_a_clash_names_both_unless_priority_or_a_prefix_settles_it(kind):
    plugins = [plugin("acme", kind("x", int)), plugin("zenith", kind("x", float))]
    with pytest.raises(PluginError, match="'acme' and 'zenith' both provide"):
        Host(plugins).find(kind, "x")
    assert Host(plugins).find(kind, "zenith:x") is float
    assert Host([*plugins, plugin("best", kind("x", str, priority=1))]).find(kind, "x") is str


def test_the_program_wins_a_tie_and_may_register_again():
    host = Host([plugin("acme", KVStore("x", int))])
    host.register(KVStore("x", float))
    host.register(KVStore("x", str))
    assert host.find(KVStore, "x") is str
    assert host.provided(Device) == []


def test_an_unknown_name_gives_near_matches_advice_and_failed_plugins():
    broken = types.ModuleType("broken")
    broken.ophost_kvstores = lambda: [Device("gpu", int)]
    host = Host([plugin("acme", KVStore("dist_sync", int)), broken])
    with pytest.raises(PluginError, match=r"no KVStore 'dist_snyc'.*dist_sync.*Ask\..*'broken'"):
        host.find(KVStore, "dist_snyc", advice="Ask.")


def test_a_name_has_no_colon():
    with pytest.raises(ContractError, match="without ':'"):
        Device("a:b", int)
