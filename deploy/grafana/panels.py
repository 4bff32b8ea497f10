"""The few kinds of panel that the dashboards are made of.

A series that has the label `simulated="true"` says so in its legend, and a table has a column for it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as parts
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${source}")
COLUMNS = 24
COLOURS = {
    "green": "ready|free|useful|running|succeeded",
    "blue": "allocated|saving",
    "yellow": "queued|suspect|warning",
    "orange": "held|unavailable|recovering",
    "red": "lost|redone|failed|fatal",
    "purple": "hung",
}
LINKS = {"node": "/d/phalanx-nodes?var-node=", "job_id": "/d/phalanx-jobs?var-job_id="}
HEADINGS = {"job_id": "job"}

Queries = Mapping[str, str]  # By legend.
Panel = stat.Panel | table.Panel | timeseries.Panel
P = TypeVar("P", stat.Panel, table.Panel, timeseries.Panel)


def board(
    name: str, title: str, sections: Mapping[str, Sequence[Sequence[Panel]]], *variables: Any
) -> parts.Dashboard:
    """A section is made of lines, whose panels share the width."""
    links = dashboard.DashboardLink("Phalanx").type(parts.DashboardLinkType.DASHBOARDS).tags(["phalanx"])
    built = (
        dashboard.Dashboard(f"Phalanx: {title}")
        .uid(f"phalanx-{name}")
        .tags(["phalanx"])
        .readonly()
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(parts.DashboardCursorSync.CROSSHAIR)
        .link(links.keep_time(True))
        .variables([dashboard.DatasourceVariable("source").label("Source").type("prometheus"), *variables])
    )
    for heading, lines in sections.items():
        built.with_row(dashboard.Row(heading))
        for line in lines:
            for panel in line:
                built.with_panel(panel.span(COLUMNS // len(line)))
    result = built.build()
    for link in result.links or ():
        link.placement = None  # type: ignore[assignment]  # The default hides them in a menu.
    for number, each in enumerate(result.panels or (), 1):
        each.id_val = number
    return result


def choice(label: str, title: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(parts.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(parts.VariableSort.NATURAL_ASC)
    )


def figure(
    title: str,
    query: str,
    unit: str = "short",
    *,
    about: str = "",
    legend: str = "",
    colours: Sequence[str | float] = ("text",),
) -> Panel:
    """`colours` has the values at which the colour changes between them: `("green", 1, "red")`."""
    steps = [
        parts.Threshold(None if start is None else float(start), str(colour))
        for start, colour in zip((None, *colours[1::2]), colours[::2], strict=True)
    ]
    is_named = bool(legend) or _keeps_simulated(query)
    return (
        _common(stat.Panel(), title, about)
        .height(4)
        .unit(unit)
        .no_value("-")
        .with_target(_target("A", query, legend).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .text_mode(kinds.BigValueTextMode.VALUE_AND_NAME if is_named else kinds.BigValueTextMode.VALUE)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.VALUE)
        .thresholds(dashboard.ThresholdsConfig().mode(parts.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def graph(
    title: str, queries: Queries, unit: str = "short", *, about: str = "", stacked: bool = False
) -> Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    panel = (
        _common(timeseries.Panel(), title, about)
        .height(9)
        .unit(unit)
        .targets(
            [_target(_letter(n), query, text).range() for n, (text, query) in enumerate(queries.items())]
        )
        .legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
        .tooltip(
            common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
        )
        .show_points(kinds.VisibilityMode.NEVER)
        .fill_opacity(60 if stacked else 0)
    )
    if unit != "celsius":
        panel.axis_soft_min(0)
    if stacked:
        panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL))
    if any(text in ("{{state}}", "{{phase}}", "{{severity}}") for text in queries):
        for colour, names in COLOURS.items():
            panel.override_by_regexp(
                f"/^({names})\\b.*/", _set(color={"mode": "fixed", "fixedColor": colour})
            )
    return panel


def listing(
    title: str,
    labels: Sequence[str],
    columns: Mapping[str, tuple[str, str]],
    *,
    about: str = "",
    ascending: bool = False,
) -> Panel:
    """Each column is a query and its unit, and all have the same labels. One with no heading is hidden."""
    # Grafana names a table's values after their query only if there are several.
    values = [f"Value #{_letter(n)}" for n in range(len(columns))] if len(columns) > 1 else ["Value"]
    headings = dict(zip(values, columns, strict=True))
    shown = [*labels, *(value for value in values if headings[value])]
    panel = (
        _common(table.Panel(), title, about)
        .height(9)
        .no_value("-")
        .filterable(True)
        .with_transformation(_step("filterFieldsByName", include={"names": [*labels, *values]}))
        .with_transformation(_step("merge"))
        .with_transformation(
            _step(
                "organize",
                indexByName={name: n for n, name in enumerate(shown)},
                excludeByName={value: True for value in values if value not in shown},
                renameByName=HEADINGS | {value: text for value, text in headings.items() if text},
            )
        )
    )
    for n, (heading, (query, unit)) in enumerate(columns.items()):
        target = prometheus.Dataquery().datasource(SOURCE).ref_id(_letter(n)).expr(query)
        panel.with_target(target.format(PromQueryFormat.TABLE).instant())
        if heading:
            panel.override_by_name(heading, _set(unit=unit))
    for label in labels:
        if label in LINKS:
            link = {"title": "Show", "url": LINKS[label] + "${__value.raw}&${__url_time_range}"}
            panel.override_by_name(HEADINGS.get(label, label), _set(links=[link]))
    if first := next(iter(columns)):
        panel.sort_by([common.TableSortByFieldState().display_name(first).desc(not ascending)])
    return panel


def _common(panel: P, title: str, about: str) -> P:
    panel.title(title).datasource(SOURCE)
    return panel.description(about) if about else panel


def _target(letter: str, query: str, legend: str) -> prometheus.Dataquery:
    if _keeps_simulated(query):
        # A blank, where an empty legend would have Grafana show the whole query.
        query = f'label_replace({query}, "note", " ", "simulated", ".*")' if not legend else query
        query = f'label_replace({query}, "note", " (simulated)", "simulated", "true")'
        legend += "{{note}}"
    return (
        prometheus.Dataquery().datasource(SOURCE).ref_id(letter).expr(query).legend_format(legend or "__auto")
    )


def _keeps_simulated(query: str) -> bool:
    return "simulated)" in query


def _letter(number: int) -> str:
    return chr(ord("A") + number)


def _set(**values: object) -> list[parts.DynamicConfigValue]:
    return [parts.DynamicConfigValue(name, value) for name, value in values.items()]


def _step(kind: str, **options: object) -> parts.DataTransformerConfig:
    return parts.DataTransformerConfig(kind, options=options)
