"""The engine's modules import each other in no circle, not even for type checking."""

import grimp

PACKAGE = "engine_adapter.local"


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("engine_adapter", cache_dir=None)
    circles = [
        (module, imported)
        for module in graph.find_descendants(PACKAGE)
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert circles == []
