"""The guide's script needs a pretrained model, so it is compared with the example and not run."""

from manual import ROOT, blocks


def test_the_guide_shows_the_whole_chat_example():
    (script,) = [text for language, text in blocks(ROOT / "docs/finetuning/README.md") if language == "python3"]
    example = (ROOT / "examples/finetune_chat.py").read_text(encoding="utf-8")
    code_after_docstring = example.split('"""', 2)[2]
    assert script.strip() == code_after_docstring.strip()
