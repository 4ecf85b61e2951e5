"""Primitives for charts as inline SVG.

Coordinates are percentages and the SVG is never scaled, so a chart fills any width while its text
keeps its size. Offsets, radii and heights are in pixels.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

_TICK_STEP_MULTIPLIERS = (1, 2, 5, 10)


class Point(NamedTuple):
    """A point in data coordinates."""

    x: float
    y: float


class Axis:
    """A range that covers `values` with a margin, and has about `tick_count` round ticks."""

    def __init__(
        self,
        values: Iterable[float],
        format_tick: Callable[[float], str] = "{:g}".format,
        *,
        tick_count: int = 5,
        margin_fraction: float = 0.06,
    ) -> None:
        sorted_values = sorted(values)
        min_value = sorted_values[0]
        max_value = sorted_values[-1]
        margin = max(max_value - min_value, abs(max_value) / 4) * margin_fraction or 1.0
        self.low = min_value - margin
        self.high = max_value + margin
        step = _round_tick_step((self.high - self.low) / tick_count)
        tick_indices = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        self.tick_labels = {index * step: format_tick(index * step) for index in tick_indices}

    def to_percent(self, value: float) -> float:
        """Return the position of `value` on the axis, clamped to the range from 0 to 100."""
        fraction = (value - self.low) / (self.high - self.low)
        return round(100 * min(max(fraction, 0), 1), 2)


def _round_tick_step(exact_step: float) -> float:
    power_of_ten: float = 10 ** math.floor(math.log10(exact_step))
    round_steps = (multiplier * power_of_ten for multiplier in _TICK_STEP_MULTIPLIERS)
    return min(round_steps, key=lambda step: abs(step - exact_step))


def render_element(tag: str, content: str = "", tooltip: str = "", **attributes: object) -> Markup:
    """Render an SVG element, escaping `tooltip`, `attributes`, and `content` unless it is Markup.

    The keywords `class_` and `aria_label` become the attributes "class" and "aria-label".
    """
    rendered_attributes = "".join(
        f' {name.strip("_").replace("_", "-")}="{escape(value)}"'
        for name, value in attributes.items()
    )
    title = f"<title>{escape(tooltip)}</title>" if tooltip else ""
    return Markup(f"<{tag}{rendered_attributes}>{escape(content)}{title}</{tag}>")


class Plot:
    """A grid on which shapes are drawn in order. Without `y_title`, the y-axis is hidden."""

    def __init__(self, x_axis: Axis, y_axis: Axis, x_title: str, y_title: str = "") -> None:
        self.x_axis = x_axis
        self.y_axis = y_axis
        self._elements = [render_element("rect", width="100%", height="100%", class_="background")]
        for x, label in x_axis.tick_labels.items():
            self.draw_vertical_line(x, "grid")
            self.draw_text(Point(x, y_axis.low), label, "tick", dy=17)
        if y_title:
            for y, label in y_axis.tick_labels.items():
                self.draw_horizontal_line(y, "grid")
                self.draw_text(Point(x_axis.low, y), label, "tick end", dx=-7, dy=4)
        self.draw_text(Point(x_axis.high, y_axis.low), x_title, "caption end", dy=35)
        self.draw_text(Point(x_axis.low, y_axis.high), y_title, "caption start", dx=-30, dy=-12)

    def _format_coordinates(self, point: Point, unit: str = "%") -> tuple[str, str]:
        x_percent = self.x_axis.to_percent(point.x)
        y_percent = 100 - self.y_axis.to_percent(point.y)
        return f"{x_percent:g}{unit}", f"{y_percent:g}{unit}"

    def draw_line(self, start: Point, end: Point, css_class: str, tooltip: str = "") -> None:
        x1, y1 = self._format_coordinates(start)
        x2, y2 = self._format_coordinates(end)
        line = render_element("line", tooltip=tooltip, x1=x1, y1=y1, x2=x2, y2=y2, class_=css_class)
        self._elements.append(line)

    def draw_horizontal_line(self, y: float, css_class: str) -> None:
        self.draw_line(Point(self.x_axis.low, y), Point(self.x_axis.high, y), css_class)

    def draw_vertical_line(self, x: float, css_class: str, tooltip: str = "") -> None:
        self.draw_line(Point(x, self.y_axis.low), Point(x, self.y_axis.high), css_class, tooltip)

    def draw_marker(
        self, center: Point, css_class: str, tooltip: str = "", *, radius: float = 4
    ) -> None:
        x, y = self._format_coordinates(center)
        circle = render_element("circle", tooltip=tooltip, cx=x, cy=y, r=radius, class_=css_class)
        self._elements.append(circle)

    def draw_text(
        self, anchor: Point, text: str, css_class: str, *, dx: int = 0, dy: int = 0
    ) -> None:
        x, y = self._format_coordinates(anchor)
        element = render_element("text", text, x=x, y=y, dx=dx, dy=dy, class_=css_class)
        self._elements.append(element)

    def draw_polyline(self, points: Sequence[Point], css_class: str) -> None:
        # A polyline does not accept percentages, so it goes into a nested SVG that is stretched.
        coordinates = " ".join(",".join(self._format_coordinates(point, "")) for point in points)
        polyline = render_element("polyline", points=coordinates, class_=css_class)
        svg = render_element("svg", polyline, viewBox="0 0 100 100", preserveAspectRatio="none")
        self._elements.append(svg)

    def draw_rectangle(self, corner: Point, opposite: Point, css_class: str) -> None:
        corners = [corner, Point(corner.x, opposite.y), opposite, Point(opposite.x, corner.y)]
        self.draw_polyline(corners, css_class)

    def render_svg(self, description: str, *, height: int) -> Markup:
        content = Markup("").join(self._elements)
        return render_element("svg", content, height=height, role="img", aria_label=description)
