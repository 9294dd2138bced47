"""The code files of an export: this package's own definitions, gathered into files that do not import it."""

import ast
import graphlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from mert_plugin import __version__
from mert_plugin.encoders import Family
from mert_plugin.encoders.checkpoints.huggingface import HuggingFaceFiles

_MODELING, _EXTRACTION = "modeling_mert", "feature_extraction_mert"
CODE_FILES = (f"{_MODELING}.py", f"{_EXTRACTION}.py")
_MODEL, _CLASSIFIER, _EXTRACTOR = "MertModel", "MertForSequenceClassification", "MertFeatureExtractor"
_AUTO_CLASSES = {"AutoConfig": "MertConfig", "AutoModel": _MODEL, "AutoModelForAudioClassification": _CLASSIFIER}
_PACKAGE, _CLASSES = "mert_plugin.", f"{__package__}.modeling"


def is_built_in(family: Family) -> bool:
    return type(family).__module__.startswith(_PACKAGE)


def write_code(folder: Path, family: Family, layout: HuggingFaceFiles, is_classifier: bool) -> HuggingFaceFiles:
    """Write the code of one family, and return `layout` with the entries that lead transformers to it."""
    model = [(_CLASSES, _CLASSIFIER), (type(family).__module__, type(family).__name__)]
    for file, wanted in zip(CODE_FILES, (model, [(_CLASSES, _EXTRACTOR)])):
        (folder / file).write_text(standalone_source(wanted), encoding="utf-8")
    config = {
        "architectures": [_CLASSIFIER if is_classifier else _MODEL],
        "auto_map": {auto: f"{_MODELING}.{name}" for auto, name in _AUTO_CLASSES.items()},
    }
    extractor = {
        "feature_extractor_type": _EXTRACTOR,
        "auto_map": {"AutoFeatureExtractor": f"{_EXTRACTION}.{_EXTRACTOR}"},
    }
    return HuggingFaceFiles(layout.weights, layout.config | config, layout.extractor | extractor)


class _Module:
    def __init__(self, name: str) -> None:
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.origin is not None
        source = Path(spec.origin).read_text(encoding="utf-8")
        self.lines, self.statements = source.splitlines(), dict[str, ast.stmt]()  # by the name that each binds
        for statement in ast.parse(source).body:
            self.statements |= dict.fromkeys(_bound_names(statement), statement)

    def text(self, statement: ast.stmt) -> str:
        first = min(part.lineno for part in (statement, *getattr(statement, "decorator_list", ())))
        return "\n".join(self.lines[first - 1 : statement.end_lineno])


def _bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def standalone_source(wanted: Iterable[tuple[str, str]]) -> str:
    """Return one module with the wanted definitions, each a module's name and its own, and with all that they name."""
    modules: dict[str, _Module] = {}
    used: dict[str, set[ast.stmt]] = {}
    needs: dict[str, set[str]] = {}
    imports: dict[tuple[str, str], set[str]] = {}
    owners: dict[str, str] = {}
    pending, seen = list(wanted), set[tuple[str, str]]()
    while pending:
        if (each := pending.pop()) in seen:
            continue
        seen.add(each)
        module, name = each
        if module not in modules:
            modules[module], used[module], needs[module] = _Module(module), set(), set()
        statement = modules[module].statements.get(name)
        if isinstance(statement, ast.ImportFrom) and (source := statement.module or "").startswith(_PACKAGE):
            needs[module].add(source)
            pending.append((source, name))
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            alias = statement.names[_bound_names(statement).index(name)]
            key = ("from", statement.module or "") if isinstance(statement, ast.ImportFrom) else ("import", alias.name)
            imports.setdefault(key, set()).add(ast.unparse(alias))
        elif statement is not None:  # else it is a local or a built-in name
            if owners.setdefault(name, module) != module:
                raise NameError(f"An export needs {name} from both {owners[name]} and {module}. Rename one.")
            used[module].add(statement)
            pending += [(module, node.id) for node in ast.walk(statement) if isinstance(node, ast.Name)]

    def is_library(key: tuple[str, str]) -> bool:
        return key[1].partition(".")[0] not in sys.stdlib_module_names

    lines = [
        f"{f'from {source} ' * (kind == 'from')}import {', '.join(sorted(imports[kind, source]))}"
        for kind, source in sorted(imports, key=lambda key: (is_library(key), key[0] == "from", key[1]))
    ]
    parts = [f'"""`mert export` copied this code from mert_plugin {__version__}."""\n\n' + "\n".join(lines)]
    for module in graphlib.TopologicalSorter({name: sorted(needs[name]) for name in sorted(needs)}).static_order():
        if statements := sorted(used[module], key=lambda statement: statement.lineno):
            parts += [f"# From {module}", *map(modules[module].text, statements)]
    return "\n\n\n".join(parts) + "\n"
