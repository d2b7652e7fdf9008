"""Writes a picture as the events that TensorBoard's Graphs tab reads."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from tensorboard.compat.proto import config_pb2, event_pb2, graph_pb2, node_def_pb2

from tapekit.errors import bytes_text
from tapekit.view.picture import NO_BADGE, Badge, Badges, Group, GroupKind, Look, Node, Role
from tapekit.view.profile import Measurements
from tapekit.view.words import alarm_text, line_text, shapes_text

_MOST_NAMES = 6
_SPACE = "\N{NO-BREAK SPACE}"
_SIGNS, _ALIKE = "/:*+=<>@&|~%", "∕꞉∗＋＝˂˃＠＆∣∼％"
_LOOK_ALIKES = str.maketrans(
    {" ": _SPACE, "–": "-", "…": "..", "×": "x", **dict(zip(_SIGNS, _ALIKE))}
)
_UNSAFE = re.compile(rf"[^\w\-.,()\[\]{_ALIKE}{_SPACE}]")
# TensorBoard keeps names as keys of JavaScript objects, and hides nodes of some types.
_RESERVED = re.compile(
    r"__.*|constructor|length|hasOwnProperty|isPrototypeOf|propertyIsEnumerable"
    r"|to(Locale)?String|valueOf|Const|NoOp|.*Summary|\(.*\)"
)


def events(root: Group, measured: Measurements, badges: Badges) -> Iterator[Any]:
    names, statements = _names(_with_warnings(root), badges)
    yield event_pb2.Event(graph_def=_graph(names, statements, badges).SerializeToString())
    for tag, seconds in measured.seconds.items():
        event = event_pb2.Event()
        event.tagged_run_metadata.tag = tag
        statistics = _statistics(names, seconds, measured.sizes[tag])
        event.tagged_run_metadata.run_metadata = statistics.SerializeToString()
        yield event


def _with_warnings(root: Group) -> Group:
    """`root` with a scope around each unused control, since a lone node is hard to see."""
    if not root.children:  # TensorBoard takes an empty graph for a broken one.
        root.children.append(Node(Look("empty tape", None, Role.VALUE), []))
    for position, child in enumerate(root.children):
        if isinstance(child, Node) and child.look.role is Role.UNUSED:
            root.children[position] = Group(f"UNUSED {child.look.label}", GroupKind.RANGE, [child])
    return root


@lru_cache(maxsize=1024)
def _safe(label: str) -> str:
    name = _UNSAFE.sub("_", label.translate(_LOOK_ALIKES))
    return f"{_SPACE}{name}{_SPACE}" if _RESERVED.fullmatch(name) else name


def _names(root: Group, badges: Badges) -> tuple[dict[Node, str], dict[Node, str]]:
    """Each node's path, in running order, and its statement. TensorBoard merges equal paths."""
    names: dict[Node, str] = {}
    statements: dict[Node, str] = {}
    stack: list[tuple[str, dict[str, int], str]] = [("", {}, "")]
    for child, depth in root.walk():
        prefix, taken, statement = stack[depth]
        if isinstance(child, Node):
            label = child.look.label
            if label in taken and child.look.role in (Role.CONTROL, Role.OUTPUT):
                label += f" ({child.look.role.value})"  # Its statement has its name too.
        else:
            label = _loop_label(child) if child.kind is GroupKind.LOOP else child.label
        if badges and (alarm := badges.get(child, NO_BADGE).alarm):
            label = f"{alarm.value.upper()}: {label}"  # A trail from the first view to the node.
        name = label = _safe(label)
        while name in taken:
            taken[label] += 1
            name = f"{label}({taken[label]})"
        taken[name] = 1
        if isinstance(child, Node):
            names[child], statements[child] = prefix + name, statement
        else:
            stack[depth + 1 :] = [(f"{prefix}{name}/", {}, child.heading.text or statement)]
    return names, statements


def _loop_label(loop: Group) -> str:
    """A loop's name with what it calls, since a closed scope shows nothing else."""
    steps = [loop]
    while steps[0] is loop or any(step.kind is GroupKind.RANGE for step in steps):
        parts = ([step] if step.kind is GroupKind.STEP else step.children for step in steps)
        steps = [step for part in parts for step in part if isinstance(step, Group)]
    called = (g.label for g in steps[-1].groups() if g.kind is GroupKind.CALL)
    names = list(dict.fromkeys(called))[:_MOST_NAMES]
    count = steps[-1].number - steps[0].number + 1  # A long run with values has only a sample.
    return f"{count} × {', '.join(names)}" if names else loop.label


def _one_of_each_role(names: dict[Node, str]) -> dict[Node, str]:
    """Nodes to list first, since TensorBoard gives out colours in order of appearance."""
    samples = {look.role: node for look, node in {node.look: node for node in names}.items()}
    order = Role.CONTROL, Role.PATH, Role.OUTPUT, Role.INPUT, Role.PRUNED, Role.STOP, Role.UNUSED
    return {samples[role]: names[samples[role]] for role in order if role in samples}


def _graph(names: dict[Node, str], statements: dict[Node, str], badges: Badges) -> Any:
    graph = graph_pb2.GraphDef()
    templates: dict[tuple[Look, int, str], bytes] = {}
    add = graph.node.add
    for node, name in (_one_of_each_role(names) | names).items():
        key = node.look, node.kept, statements[node]
        if key not in templates:
            templates[key] = _template(*key).SerializeToString()
        inputs = [f"{names[maker]}:{port}" if port else names[maker] for maker, port in node.inputs]
        (written := add(name=name, input=inputs)).MergeFromString(templates[key])
        if badges and node in badges:
            _add_badge(written, badges[node])
    return graph


def _add_badge(node: Any, badge: Badge) -> None:
    texts = {"value": badge.value, "adjoint norm": badge.adjoint, "alarm": alarm_text(badge)}
    for key, text in texts.items():
        if text:
            node.attr[key].placeholder = text
    if badge.alarm:
        node.device = f"/device:{badge.alarm.value.replace(' ', '_')}:0"


def _device(look: Look) -> str:
    """TensorBoard colours by device, so each role is one."""
    return f"/device:{look.role.value.replace(' ', '_')}:0"


def _template(look: Look, kept: int, statement: str) -> Any:
    node = node_def_pb2.NodeDef(op=_safe(look.operation or "Value"), device=_device(look))
    texts = {
        "name": "" if _safe(look.label) == look.label else look.label,
        "statement": statement,
        "source": line_text(look.source),
        "operands": shapes_text(look.operands),
        "kept": bytes_text(kept) if kept else "",
        look.role.value: look.note,
    }
    for key, text in texts.items():
        if text:
            node.attr[key].placeholder = text  # The only field that is shown unescaped.
    for form in look.results:
        shape = node.attr["_output_shapes"].list.shape.add(unknown_rank=isinstance(form, str))
        for size in () if isinstance(form, str) else form:
            shape.dim.add(size=size)
    return node


def _statistics(names: Mapping[Node, str], seconds: Counter[int], sizes: Counter[int]) -> Any:
    """Times and bytes. The nodes run back to back, as a scope's time is from start to end."""
    metadata = config_pb2.RunMetadata()
    devices: dict[str, Any] = {}
    clock = 1.0
    for node, name in names.items():
        device = _device(node.look)
        if device not in devices:
            devices[device] = metadata.step_stats.dev_stats.add(device=device).node_stats
        start = round(clock)
        clock += 1e6 * seconds[node.index]
        statistics = devices[device].add(
            node_name=name, all_start_micros=start, all_end_rel_micros=round(clock) - start
        )
        statistics.memory.add(total_bytes=node.kept + sizes[node.index])
        # A node that costs nothing needs an output to keep its label, and each output an axis.
        for form in node.look.results[:1]:
            shape = statistics.output.add().tensor_description.shape
            for size in form if form and isinstance(form, tuple) else (1,):
                shape.dim.add(size=size)
    return metadata
