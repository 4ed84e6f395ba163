"""The user's code that is uploaded with a model."""

import ast
from pathlib import Path

import pytest

from onward.job.packaging import folder


def copied(files, modules=("net",)):
    for name, text in files.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_bytes(text.encode())
    result = folder.copy_modules(list(modules), [str(Path("project").resolve())], Path("copy"))
    paths = filter(Path.is_file, Path("copy").rglob("*"))
    return result, {str(path.relative_to("copy")): path.read_text("utf-8-sig") for path in paths}


def test_only_the_python_that_the_model_imports_is_copied():
    result, files = copied(
        {
            "net.py": "\ufeffimport json, torch.nn\r\ndef build():\r\n    from layers.block import Block\r\n",
            "layers/__init__.py": "",
            "layers/block.py": "import net, einops\nfrom . import norm\n",
            "layers/norm.py": "",
            "layers/table.csv": "1\n",
            "numpy/notes.py": "",
            "download.py": "",
        }
    )
    assert set(files) == {"net.py", "layers/__init__.py", "layers/block.py", "layers/norm.py"}
    assert result == ({"torch", "einops"}, [])


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ('login("{}")', "hf_" + "aB" * 17),
        ('HEADERS = {{"Authorization": "Bearer {}"}}', "sk-proj-" + "a1" * 20),
        ('os.environ["WANDB_API_KEY"] = "{}"', "0f" * 20),
        ("password: str = '{}'", "hunter2"),
        ('URL = "postgresql://me:{}@db/x"', "hunter2"),
        ('PEM = """-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----"""', "Ab9+" * 20),
    ],
)
def test_a_secret_is_left_out_and_the_file_is_still_python(line, secret):
    result, files = copied({"net.py": line.format(secret)})
    assert secret not in files["net.py"]
    assert ast.parse(files["net.py"]).body
    assert result.warnings == ["What looks like a secret in net.py is left out of MLflow's copy."]


def test_code_that_only_resembles_a_secret_is_kept():
    text = (
        "hf_tokenizer_for_llama3_models = load(token=os.environ['HF_TOKEN'])\n"
        "pad_token = '<|endoftext|>'\n"
        "url = f'https://{user}:{password}@host:8080/a'\n"
        "name = 'task-with-a-rather-long-name-2'\n"
    )
    result, files = copied({"net.py": text})
    assert files == {"net.py": text}
    assert not result.warnings
