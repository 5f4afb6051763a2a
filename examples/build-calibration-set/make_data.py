"""Writes five small corpora from text that comes with Python: its manual, its source and its docstrings."""

import ast
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


pages = [{"name": name, "text": text} for name, text in sorted(topics.items())]
write("manual.jsonl", [page for index, page in enumerate(pages) if index % 4])
write("test.jsonl", pages[::4])

code, docstrings, chat = [], [], []
for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")):
    tree = ast.parse(path.read_bytes())
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and (text := ast.get_docstring(node)):
            docstrings.append({"text": text})
        elif isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
            question = f"What does {path.stem}.{node.name} do?"
            chat.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": text}]})
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            code.append({"text": ast.unparse(node)})
write("code.jsonl", code)
write("docstrings.jsonl", docstrings)
write("chat.jsonl", chat)
