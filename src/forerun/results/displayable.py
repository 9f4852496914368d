"""Lets a result show itself. This is the one place that reaches up to the `report` package."""


class Printable:
    def __str__(self) -> str:
        """The summary that the command prints."""
        from forerun.report.results import text

        return text(self)


class Displayable(Printable):
    def to_html(self) -> str:
        """The HTML report, as one page that works offline. Save it as UTF-8."""
        from forerun.report.results import page

        return page(self)

    def _repr_html_(self) -> str | None:
        from forerun.report.results import notebook_page

        return notebook_page(self)
