"""Write the data that the YAMLs read, from the functions and docstrings of Python's standard library."""

import argparse
import ast
import json
import random
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def documented_functions() -> Iterator[dict[str, str]]:
    """Short functions, each without its docstring, and the docstring's first paragraph."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with tokenize.open(path) as file:
            tree = ast.parse(file.read())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1 and (docstring := ast.get_docstring(node)):
                del node.body[0]
                code, summary = ast.unparse(node), " ".join(docstring.split("\n\n")[0].split())
                if 60 < len(code) < 700 and 20 < len(summary) < 100:
                    yield {"module": path.stem, "code": code, "summary": summary, "docstring": docstring}


def write_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def as_chat(row: dict[str, str]) -> dict[str, Any]:
    turns = f"What does this do?\n\n{row['code']}", row["summary"], "Which module is it from?", row["module"]
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def write_corpora(folder: Path, rows: list[dict[str, str]], tokenizer_name: str) -> None:
    import numpy as np
    from streaming import MDSWriter
    from transformers import AutoTokenizer

    write_lines(folder / "chats.jsonl", list(map(as_chat, rows)))
    write_lines(folder / "code.jsonl", [{"text": row["code"]} for row in rows])
    (folder / "prose.txt").write_text("".join(" ".join(row["docstring"].split()) + "\n" for row in rows), "utf-8")
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    documents = tokenizer([row["code"] for row in rows])["input_ids"]
    np.concatenate([[*ids, tokenizer.eos_token_id] for ids in documents]).astype(np.uint16).tofile(
        folder / "tokens.npy"
    )
    with MDSWriter(out=str(folder / "mds"), columns={"text": "str"}, size_limit=1 << 14, exist_ok=True) as writer:
        for row in rows:
            writer.write({"text": row["code"]})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", action="store_true", help="also write chats, text, a token array and MDS shards")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the token array")
    options = parser.parse_args(arguments)
    folder = Path("runs/data")
    folder.mkdir(parents=True, exist_ok=True)
    rows = list({row["summary"]: row for row in documented_functions()}.values())
    random.Random(0).shuffle(rows)
    write_lines(folder / "val.jsonl", rows[:32])
    write_lines(folder / "train.jsonl", rows[32:])
    if options.corpora:
        write_corpora(folder, rows[32:], options.tokenizer)


if __name__ == "__main__":
    main()
