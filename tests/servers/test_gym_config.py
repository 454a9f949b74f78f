"""NeMo Gym's rules for a configuration."""

from pathlib import Path

import pytest

from rollscope.core.errors import InputError
from rollscope.servers.config import load_config


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NEMO_GYM_EXTRA_ROOTS", raising=False)


def write(**files):
    for name, text in files.items():
        path = Path(name.replace("__", "/") + ".yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def resolved(*arguments):
    return load_config(arguments).values


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load_config(arguments)
    return str(caught.value)


def test_a_file_overrides_what_it_pulls_in_and_a_later_sibling_an_earlier_one():
    write(
        top="{config_paths: [first.yaml, second.yaml], a: top}",
        first="{a: first, b: first, c: first, d: first}",
        second="{config_paths: [inner.yaml], a: second, b: second}",
        inner="{a: inner, b: inner, c: inner}",
    )
    expected = {"a": "top", "b": "second", "c": "inner", "d": "first"}
    assert resolved("top.yaml") == resolved("+config_paths=[top.yaml]") == expected


def test_a_file_that_is_pulled_in_twice_is_merged_once():
    write(a="{config_paths: [base.yaml], x: a}", b="config_paths: [./base.yaml]", base="x: base")
    assert resolved("a.yaml", "b.yaml") == {"x": "a"}


def test_files_are_found_above_the_file_that_names_them_and_under_extra_roots(monkeypatch):
    write(gym__bench__one="config_paths: [servers/base.yaml]", gym__servers__base="x: 1")
    assert resolved("gym/bench/one.yaml") == {"x": 1}
    assert "names servers/base.yaml" in refusal("+config_paths=[servers/base.yaml]")
    monkeypatch.setenv("NEMO_GYM_EXTRA_ROOTS", "gym")
    assert resolved("+config_paths=[servers/base.yaml]") == {"x": 1}


def test_a_cycle_of_files_is_named():
    write(a="config_paths: [b.yaml]", b="config_paths: [c.yaml]", c="config_paths: [a.yaml]")
    assert "cycle: a.yaml -> b.yaml -> c.yaml -> a.yaml" in refusal("a.yaml")


def test_env_yaml_stands_between_the_files_and_the_overrides():
    write(a="{x: a, y: a, z: a}", env="{y: env, z: env, config_paths: [other.yaml]}", other="x: other")
    assert resolved("a.yaml", "++z=typed") == {"x": "a", "y": "env", "z": "typed"}
    assert resolved() == {"x": "other", "y": "env", "z": "env"}
    assert resolved("env.yaml", "a.yaml") == {"x": "a", "y": "a", "z": "a"}


def test_env_yaml_is_found_in_a_checkout_but_in_no_other_folder_above():
    write(gym__bench__a="x: a", gym__env="x: env")
    assert resolved("gym/bench/a.yaml") == {"x": "a"}
    Path("gym/nemo_gym").mkdir()
    Path("gym/nemo_gym/__init__.py").touch()
    assert resolved("gym/bench/a.yaml") == {"x": "env"}


@pytest.mark.parametrize(
    "text",
    ["{name: conda, dependencies: [numpy]}", "maze: {resources_servers: {maze: {entrypoint: app.py}}}"],
)
def test_another_kind_of_env_yaml_is_left_out_with_a_note(capsys, text):
    write(a="name: mine", env=text)
    assert resolved("a.yaml") == {"name": "mine"}
    assert "env.yaml is left out" in capsys.readouterr().err


BASE = "base: {n: 1, deep: {p: 1, q: 1}}\n"
WHOLE = {"n": 1, "deep": {"p": 1, "q": 1}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: {_inherit_from: base, deep: {q: 2}}", {"a": {"n": 1, "deep": {"p": 1, "q": 2}}}),
        ("a: {_copy: base.deep, q: 2}", {"base": WHOLE, "a": {"p": 1, "q": 2}}),
        ("a: ${inherit_from:base.deep}", {"base": {"n": 1}, "a": {"p": 1, "q": 1}}),
        ("a: [{b: '${copy:base.n}'}]", {"base": WHOLE, "a": [{"b": 1}]}),
        ("a: {_inherit_from: base}\nb: {_inherit_from: base}", {"a": WHOLE, "b": WHOLE}),
        ("a: {_inherit_from: b, n: 3}\nb: {_inherit_from: base, m: 2}", {"a": WHOLE | {"n": 3, "m": 2}}),
        ("a: {_inherit_from: base, _delete_key: 'deep, m', m: '${nowhere}'}", {"a": {"n": 1}}),
        ("a: {_inherit_from: base, deep: {_delete_key: p}}", {"a": {"n": 1, "deep": {"q": 1}}}),
        ("a: {_inherit_from: base, n: '???'}", {"a": WHOLE}),
        ("a: {_delete_key: 'x, absent', x: '???', y: 1}", {"base": WHOLE, "a": {"y": 1}}),
    ],
)
def test_inheriting_copying_and_deleting(text, expected):
    write(a=BASE + text)
    assert resolved("a.yaml") == expected


def test_overrides_reach_a_source_and_its_heir():
    write(a=BASE)
    overrides = "++heir._inherit_from=base", "base.n=2", "+heir.deep.p=3", "++n=${copy:base.n}"
    assert resolved("a.yaml", *overrides) == {"heir": {"n": 2, "deep": {"p": 3, "q": 1}}, "n": 2}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("{a:1,b:{c:x,d:[1,2]},e:'f g'}", {"a": 1, "b": {"c": "x", "d": [1, 2]}, "e": "f g"}),
        ("{url:http://host:80,hosts: [a:1,b:2]}", {"url": "http://host:80", "hosts": ["a:1", "b:2"]}),
        ("{'a:1': null}", {"a:1": None}),
    ],
)
def test_mappings_as_hydra_spells_them(value, expected):
    write(a="")
    assert resolved("a.yaml", f"+x={value}") == {"x": expected}


def test_all_unset_values_are_reported_together():
    write(a="a: ???\nb:\n  c: ['???']\nd: ${a}\ne: ${url}\nf: ${url}\ng: ${oc.env:NO_SUCH_VARIABLE}")
    _, missing, url, variable = refusal("a.yaml").splitlines()
    assert missing.endswith("(???): a, b.c.0")
    assert url.endswith("'url' not found: e, f")
    assert "NO_SUCH_VARIABLE" in variable


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("config_paths: [absent.yaml]", "a.yaml: config_paths names absent.yaml"),
        ("config_paths: b.yaml", "a.yaml: config_paths must be a list"),
        ("config_paths: [a.yaml]", "cycle: a.yaml -> a.yaml"),
        ("a: {_copy: b}\nb: {_inherit_from: a}", "cycle: b -> a -> b"),
        ("a: {b: {_copy: a}}", "cycle: a -> a"),
        ("a: {_inherit_from: b.c}\nb: 1", "a: _inherit_from names b.c, which is not"),
        ("a: {_copy: b, x: 1}\nb: 1", "a: _copy needs a mapping"),
        ("a: {_copy: b, _inherit_from: b}\nb: {}", "a has both"),
        ("a: {_copy: b, _delete_key: typo}\nb: {}", "a: _delete_key names typo"),
        ("a: {_delete_key: [x]}", "a: _delete_key takes names with commas"),
        ("a: {_copy: b.c}\nb: ???", "(???): a, b"),
    ],
)
def test_a_wrong_directive_is_named(text, message):
    write(a=text)
    assert message in refusal("a.yaml")


@pytest.mark.parametrize("depth", [400, 5000])
def test_deep_nesting_is_refused(depth):
    nested = "[" * depth + "]" * depth
    write(a=f"x: {nested}", empty="")
    assert "a.yaml: its values are nested too deeply" in refusal("a.yaml")
    assert "nested too deeply" in refusal("empty.yaml", "x" + ".x" * depth + "=1")
    assert "override x: its values are nested too deeply" in refusal("empty.yaml", f"x={nested}")
