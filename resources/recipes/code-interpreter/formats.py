"""Runs in each Python kernel as it starts, and adds the results that E2B's SDK knows beyond Jupyter's.

Nothing is imported for them that a cell has not imported itself, except Pillow.
"""


def add_formats() -> None:
    """One function, so that the cells' namespace stays empty."""
    import json
    import sys
    from collections.abc import Callable
    from functools import wraps
    from typing import Any

    from IPython.core.formatters import BaseFormatter
    from IPython.core.getipython import get_ipython
    from IPython.display import display
    from PIL.Image import Image

    def as_json(value: object, otherwise: Callable[[object], object]) -> Any:
        def convert(item: Any) -> object:
            method = getattr(item, "isoformat", None) or getattr(item, "tolist", None)
            return method() if method else otherwise(item)

        # JSON has no NaN.
        return json.loads(json.dumps(value, default=convert), parse_constant=lambda _: None)

    def table(frame: Any) -> Any:
        cells = frame.astype(object).where(frame.notna(), None)
        return as_json({str(name): column.tolist() for name, column in cells.items()}, str)

    def chart(figure: Any) -> Any:
        from e2b_charts import chart_figure_to_dict

        return as_json(chart_figure_to_dict(figure), str)

    def container(value: object) -> Any:
        return as_json(value, json.JSONEncoder().default)

    def formatter(module: str, kinds: list[str], convert: Callable[[Any], Any]) -> Any:
        class Formatter(BaseFormatter):
            def __call__(self, value: object) -> Any:
                loaded = sys.modules.get(module)
                try:
                    is_ours = loaded and isinstance(value, tuple(getattr(loaded, kind) for kind in kinds))
                    return convert(value) if is_ours else None
                # What has no such form still has its others.
                except Exception:
                    return None

        return Formatter()

    get_ipython().display_formatter.formatters.update(
        {
            "aenv/data": formatter("pandas", ["DataFrame"], table),
            "aenv/chart": formatter("matplotlib.figure", ["Figure"], chart),
            "aenv/json": formatter("builtins", ["dict", "list"], container),
        }
    )

    save = Image.save

    @wraps(save)
    def save_and_show(image: Image, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            display(image)

    Image.save = save_and_show  # type: ignore[assignment, method-assign]


add_formats()
del add_formats
