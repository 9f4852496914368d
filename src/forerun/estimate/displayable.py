"""Lets a result give its own HTML report. It is the one place that reaches up to the `report` package."""


class Displayable:
    def to_html(self) -> str:
        """The report: one page that works offline. Save it as UTF-8."""
        from forerun.report.html.report import report

        return report(self)

    def _repr_html_(self) -> str | None:
        from forerun.report.html.report import notebook_report

        return notebook_report(self)
