"""Syntax tree analysis: which parts of a module can affect a result, or the value of one name."""

import ast
from collections.abc import Callable, Iterator, Set

LOGGER_NAMES = {"log", "logger", "logging", "LOG", "LOGGER", "warnings"}
LOG_METHOD_NAMES = {"debug", "info", "warn", "warning", "error", "exception", "critical"}
PURE_FUNCTION_NAMES = {"len", "str", "repr", "round", "item"}
IMPORT_FUNCTION_NAMES = {"import_module", "__import__"}
TYPING_MODULES = {"typing", "collections.abc", "__future__"}
STDLIB_DECORATORS = {"cache", "cached_property", "classmethod", "contextmanager", "property", "staticmethod"}
# Any other decorator may read its function's annotations, as singledispatch and torch.jit.script do.
ANNOTATION_IGNORING_DECORATORS = {*STDLIB_DECORATORS, "model_validator", "once_differentiable"}
# Stored digests include these fields of Python 3.11's grammar even where their value is 0, False or "".
FIELDS_KEPT_IF_FALSY = {"is_async", "level", "simple", "value"}

DEFINITION_TYPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
DYNAMIC_BINDING_NAMES = ("*", "globals", "vars", "exec")  # a statement with one of these may bind any name
USER_IMPORT_SENTINEL = "<user import>"  # a name that all imports of user-defined modules bind


def strip_nonfunctional_code(tree: ast.Module, is_excluded: Callable[[str], bool]) -> ast.Module:
    """Remove the code that cannot change a result from `tree`, in place, including imports of excluded modules."""
    return _NonfunctionalCodeStripper(is_excluded).visit(tree)


def serialize_syntax_tree(node: object) -> object:
    """Return `node` as JSON values that are equal under every Python version."""
    if isinstance(node, list):
        return [serialize_syntax_tree(item) for item in node]
    if isinstance(node, ast.AST):
        fields = ((name, value) for name, value in ast.iter_fields(node) if _should_serialize_field(name, value))
        return [type(node).__name__, {name: serialize_syntax_tree(value) for name, value in fields}]
    return repr(node)


def find_imported_names(tree: ast.AST) -> set[str]:
    """Return every dotted name that may be a module which `tree` imports, including imports within functions."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom(module=str(module)):
                names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
            case ast.Call(args=[ast.Constant(str(name)), *_]) if _get_unqualified_name(node) in IMPORT_FUNCTION_NAMES:
                names.add(name)
    return names


def find_bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def select_required_statements(body: list[ast.stmt], name: str, user_modules: Set[str]) -> list[ast.stmt]:
    """Return the statements of `body` that bind, or could mutate, `name` or any name that it depends on.

    Importing one of `user_modules` could mutate another, so if one of these imports is required, all are.
    """
    bound = {node: find_bound_names(node) for node in body}
    referenced = {node: _find_referenced_names(node) for node in body}
    # Calling a function or a class of this module reaches every name in its definition.
    definitions = {node.name: referenced[node] for node in body if isinstance(node, DEFINITION_TYPES)}
    reached = {node: _expand_reachable_names(set(_iter_evaluated_names(node)), definitions) for node in body}
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom) and find_imported_names(node) & user_modules:
            bound[node].add(USER_IMPORT_SENTINEL)
    module_names = set().union(*bound.values())

    required, selected = {name, *DYNAMIC_BINDING_NAMES}, set[ast.stmt]()
    while added := [node for node in body if node not in selected and required & (bound[node] | reached[node])]:
        selected.update(added)
        for node in added:
            required |= (bound[node] | referenced[node]) & module_names
    return [node for node in body if node in selected]


class _NonfunctionalCodeStripper(ast.NodeTransformer):
    def __init__(self, is_excluded: Callable[[str], bool]) -> None:
        self.is_excluded = is_excluded
        self.excluded_names: set[str] = set()  # the names imported from excluded modules
        self.is_in_class = False

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if isinstance(node.value, ast.Constant):
            return None
        if not (isinstance(node.value, ast.Call) and _is_logging_or_print_call(node.value)):
            return self.generic_visit(node)
        # An expression within the message is retained if it might draw a random number or consume an iterator.
        effects = [part for part in ast.walk(node.value) if part is not node.value and self._may_have_effects(part)]
        # Stored digests have no `ctx` here. Python 3.13 and later would default it to Load.
        return ast.Expr(ast.Tuple(effects, ctx=None)) if effects else None  # type: ignore[arg-type]

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call):
            _remove_string_arguments(node.exc)
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.msg = None
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Remove the string arguments of a call to a name imported from an excluded module."""
        if isinstance(node.func, ast.Name) and node.func.id in self.excluded_names:
            _remove_string_arguments(node)
        return self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """Remove an f-string's empty constants, which some Python versions append to a format specification."""
        node.values = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | None:
        is_typing_only = _get_unqualified_name(node.test) == "TYPE_CHECKING" and not node.orelse
        return None if is_typing_only else self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        """Remove imports from `TYPING_MODULES` and excluded modules, and add the latter to `excluded_names`."""
        module, is_excluded = node.module or "", self.is_excluded
        excluded = [alias for alias in node.names if is_excluded(module) or is_excluded(f"{module}.{alias.name}")]
        self.excluded_names |= {alias.asname or alias.name for alias in excluded}
        node.names = [alias for alias in node.names if alias not in excluded]
        return node if node.names and module not in TYPING_MODULES else None

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return self._visit_scope(node, is_class=True)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if all(_get_unqualified_name(decorator) in ANNOTATION_IGNORING_DECORATORS for decorator in node.decorator_list):
            node.returns = None
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        return self._visit_scope(node, is_class=False)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if self.is_in_class:  # dataclasses, pydantic and msgspec read these annotations
            return self.generic_visit(node)
        return self.generic_visit(ast.Assign([node.target], node.value)) if node.value else None

    def _visit_scope(self, node: ast.AST, is_class: bool) -> ast.AST:
        was_in_class, self.is_in_class = self.is_in_class, is_class
        self.generic_visit(node)
        self.is_in_class = was_in_class
        return node

    def _may_have_effects(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            name = _get_unqualified_name(node)
            return not (_is_string_expression(node) or name in PURE_FUNCTION_NAMES or name in self.excluded_names)
        return isinstance(node, ast.NamedExpr | ast.Starred | ast.ListComp | ast.GeneratorExp)


def _should_serialize_field(name: str, value: object) -> bool:
    # A new Python version adds fields that are None, empty or 0 unless the source uses its new syntax.
    return value not in (None, []) if name in FIELDS_KEPT_IF_FALSY else bool(value)


def _is_logging_or_print_call(call: ast.Call) -> bool:
    match call.func:
        case ast.Name("print"):
            files = (keyword.value for keyword in call.keywords if keyword.arg == "file")
            return all(_get_unqualified_name(file) == "stderr" for file in files)
        case ast.Attribute(ast.Name(logger), method):
            return logger in LOGGER_NAMES and method in LOG_METHOD_NAMES
    return False


def _remove_string_arguments(call: ast.Call) -> None:
    call.args = [argument for argument in call.args if not _is_string_expression(argument)]
    call.keywords = [keyword for keyword in call.keywords if not _is_string_expression(keyword.value)]


def _is_string_expression(node: ast.expr) -> bool:
    match node:
        case ast.Constant(str()) | ast.JoinedStr():
            return True
        case ast.BinOp(left=first, right=second) | ast.IfExp(body=first, orelse=second):
            return _is_string_expression(first) or _is_string_expression(second)
        case ast.Call(ast.Attribute(receiver, "join" | "format")):
            return _is_string_expression(receiver)
    return False


def _get_unqualified_name(node: ast.expr) -> str:
    """Return "c" if `node` is `c`, `a.b.c` or `a.b.c(...)`, and "" for any other expression."""
    match node:
        case ast.Call(function):
            return _get_unqualified_name(function)
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
    return ""


def _find_referenced_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _iter_evaluated_names(statement: ast.stmt) -> Iterator[str]:
    """Yield the names of the objects that executing `statement` could mutate. Base classes are not included."""
    if isinstance(statement, DEFINITION_TYPES):
        for decorator in statement.decorator_list:
            yield from _find_referenced_names(decorator)
        for member in statement.body if isinstance(statement, ast.ClassDef) else ():
            yield from _iter_evaluated_names(member)
    elif isinstance(statement, ast.AnnAssign):
        yield from _find_referenced_names(statement.value) if statement.value else ()
    else:
        yield from _find_referenced_names(statement)


def _expand_reachable_names(names: set[str], definitions: dict[str, set[str]]) -> set[str]:
    """Add to `names` every name that their `definitions` reference, transitively, and return `names`."""
    while added := {reference for name in names & definitions.keys() for reference in definitions[name]} - names:
        names |= added
    return names
