"""The rules of CONTRIBUTING.md that no linter checks."""

import ast
import re
from collections import Counter

from tests.support.server import PROJECT


def nodes(folder, kind):
    for path in sorted((PROJECT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, kind):
                yield f"{path.relative_to(PROJECT)}:{node.lineno}", node


def test_no_class_name_is_declared_twice():
    counts = Counter(node.name.lstrip("_") for _, node in nodes("gpu_accounting", ast.ClassDef))
    assert counts["Totals"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def test_nothing_is_multiplied_by_a_truth_value():
    def is_truth(node):
        is_bool_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "bool"
        return is_bool_call or isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)

    products = [
        (place, node) for place, node in nodes("gpu_accounting", ast.BinOp) if type(node.op) is ast.Mult
    ]
    assert products
    assert [place for place, node in products if is_truth(node.left) or is_truth(node.right)] == []


def test_no_test_module_imports_another_or_a_benchmark():
    imports = [
        (place, f"{node.module}.{alias.name}")
        for place, node in nodes("tests", ast.ImportFrom)
        for alias in node.names
    ]
    assert imports
    assert [place for place, name in imports if re.search(r"(^|\.)test_|^benchmarks", name)] == []


def test_every_link_of_the_docs_leads_to_a_file_and_a_heading():
    def headings(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (page, target, heading)
        for page in [*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md")]
        for target, heading in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        )
    ]
    assert links
    broken = [
        f"{page.name}: {target}#{heading}"
        for page, target, heading in links
        if not (page.parent / target).exists()
        or (heading and heading not in headings(page.parent / target if target else page))
    ]
    assert broken == []
