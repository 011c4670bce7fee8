"""Rules for the source as a whole, which ruff, mypy and import-linter do not check."""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.outside import ROOT

PACKAGES = ("proxy", "parsers", "engine_adapter")
MODULES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in PACKAGES
    for path in sorted((ROOT / package).glob("**/*.py"))
}


def nodes(*kinds):
    return [(path, node) for path, tree in MODULES.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def type_aliases():
    """Names at the top of a module that are spelled as a class is."""
    for path, tree in MODULES.items():
        for node in tree.body:
            for target in getattr(node, "targets", [getattr(node, "target", None)]):
                if isinstance(target, ast.Name) and re.fullmatch(r"_?[A-Z]+[a-z]\w*", target.id):
                    yield path, target.id


def test_every_module_and_class_says_what_it_is():
    silent = [
        (path, getattr(node, "name", ""))
        for path, node in nodes(ast.Module, ast.ClassDef)
        if not ast.get_docstring(node)
    ]
    assert silent == []


def test_no_type_name_is_defined_twice():
    places = defaultdict(list)
    for path, name in [*type_aliases(), *((path, node.name) for path, node in nodes(ast.ClassDef))]:
        places[name.lstrip("_")].append(path.partition("/")[0] if name == "Json" else path)
    # These two packages may not import each other, so each has its own alias for a JSON object.
    assert sorted(places.pop("Json")) == ["engine_adapter", "parsers"]
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for extra in project["optional-dependencies"].values() for line in extra)]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    imported = {node.module for _, node in nodes(ast.ImportFrom)}
    imported |= {alias.name for _, node in nodes(ast.Import) for alias in node.names}
    # `compression` is in the standard library from Python 3.14, and `backports` stands in for it before that.
    own = {*PACKAGES, *sys.stdlib_module_names, "compression", "backports"}
    distributions = packages_distributions()
    for library in {name.partition(".")[0] for name in imported} - own:
        assert declared & set(map(canonicalize_name, distributions.get(library, [library]))), library
