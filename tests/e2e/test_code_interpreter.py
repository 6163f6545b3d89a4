"""The recipe `code-interpreter`, through the e2b-code-interpreter package."""

import base64

import aenv
import pytest
from e2b_code_interpreter import Sandbox, TimeoutException
from e2e import TIMEOUT, fork

pytestmark = [pytest.mark.full, pytest.mark.profile("online"), pytest.mark.timeout(2400)]


def results_are_rich(notebook):
    assert notebook.run_code("%who_ls list").text == "['x']"
    assert notebook.run_code("import asyncio\nawait asyncio.sleep(0, {'a': x})").results[0].json == {
        "a": [41]
    }
    (table,) = notebook.run_code("import pandas\npandas.DataFrame({'a': [1.5, None]})").results
    assert table.data == {"a": [1.5, None]} and "<table" in table.html
    (figure,) = notebook.run_code(
        "import matplotlib.pyplot as plt\nplt.bar(['a', 'b'], [3, 4])\nplt.show()"
    ).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG") and figure.chart.elements[0].value == 3
    many = notebook.run_code("for n in range(1500): display(n)").results
    assert [result.text for result in many] == [str(n) for n in range(1500)]


def failures_spare_the_variables(notebook):
    error = notebook.run_code("1 / 0").error
    assert error.name == "ZeroDivisionError" and "\x1b" not in error.traceback
    with pytest.raises(TimeoutException):
        notebook.run_code("while True: pass", timeout=5)
    assert notebook.run_code("x").text == "[41]"


def languages_and_contexts_are_apart(notebook):
    odd = "a'b\t$c\n!"
    assert notebook.run_code('echo "$WHO" ${#ODD}', language="bash", envs={"ODD": odd}).logs.stdout == [
        "sandbox 8\n"
    ]
    assert (
        notebook.run_code("(process.env.ODD as string).length", language="ts", envs={"ODD": odd}).text == "8"
    )
    context = notebook.create_code_context(cwd="/tmp", request_timeout=TIMEOUT)
    assert notebook.run_code("x", context=context).error.name == "NameError"
    assert notebook.run_code("import os; os._exit(1)", context=context).error.name == "KernelDied"
    assert notebook.run_code("import os; os.getcwd()", context=context).text == "/tmp"
    notebook.remove_code_context(context)
    assert context.id not in [other.id for other in notebook.list_code_contexts()]


def test_a_real_kernel_runs_cells_and_its_variables_survive_a_fork_and_a_rewind(recipe):
    recipe("code-interpreter", "code-interpreter-v1", "--probe", "49999")
    notebook = Sandbox.create(timeout=3600, envs={"WHO": "sandbox"}, request_timeout=TIMEOUT)
    first = notebook.run_code(
        "import os\nx = [41]\nprint(os.environ['WHO'], os.environ['N'])\n!echo shell\nx", envs={"N": "1"}
    )
    assert (first.text, "".join(first.logs.stdout), first.error) == ("[41]", "sandbox 1\nshell\r\n", None)

    for number, child in enumerate(fork(notebook, 2)):
        result = child.run_code(f"x.append({number})\nx, os.environ['E2B_SANDBOX_ID'], 'N' in os.environ")
        assert result.text == repr(([41, number], child.sandbox_id, False))
        child.kill()
    same = aenv.Sandbox.connect(notebook.sandbox_id)
    before = same.checkpoint()
    assert notebook.run_code("x.clear(); x").text == "[]"
    same.rewind(before)

    results_are_rich(notebook)
    failures_spare_the_variables(notebook)
    languages_and_contexts_are_apart(notebook)
