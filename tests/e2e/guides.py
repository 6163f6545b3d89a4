"""Turns a page of `docs/guides` into one script, and checks what that printed."""

import itertools
import re

from e2e import ROOT


class Guide:
    def __init__(self, name):
        self.blocks = re.findall(
            r"^```(sh|python)\n(.*?)^```", (ROOT / f"docs/guides/{name}.md").read_text(), re.M | re.S
        )

    def script(self):
        """Python blocks that follow one another are one program."""
        parts = []
        for language, blocks in itertools.groupby(self.blocks, lambda block: block[0]):
            code = "".join(code for _, code in blocks)
            parts.append(code if language == "sh" else f"python - <<'PYTHON'\n{code}PYTHON\n")
        return "".join(parts)

    def assert_printed(self, output):
        """The lines that its `# prints:` comments promise, in their order."""
        promised, lines = re.findall(r"# prints: (.*)", self.script()), iter(output.splitlines())
        assert promised and [line for line in promised if line not in lines] == [], output
