"""TensorBoard event files, written with TensorBoard's own library so that any backend can."""

import io
import textwrap
import time
from collections.abc import Mapping
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

Layout = Mapping[str, Mapping[str, list[str]]]
"""Section title -> chart title -> patterns of the tags drawn in it."""


class EventWriter(EventFileWriter):
    def __init__(self, directory: str) -> None:
        super().__init__(directory, max_queue_size=1000, flush_secs=10)

    def restart(self, step: int) -> None:
        """Makes TensorBoard drop what an earlier run in this directory wrote after `step`."""
        start = SessionLog(status=SessionLog.START)
        self.add_event(Event(wall_time=time.time(), step=step + 1, session_log=start))

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self.add_event(event)

    def write_image(self, step: int, tag: str, pixels: Image.Image) -> None:
        encoded = io.BytesIO()
        pixels.save(encoded, "PNG", compress_level=1)
        image = Summary.Image(
            height=pixels.height, width=pixels.width, encoded_image_string=encoded.getvalue()
        )
        self._add(step, Summary(value=[Summary.Value(tag=tag, image=image)]))

    def write_text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown and HTML. An indented block stays text, whatever is in it.
        self._add(step, text_pb(tag, textwrap.indent(text, "    ", lambda line: True)))

    def write_hparams(self, values: Mapping[str, Any], run: str) -> None:
        self._add(0, hparams_pb(dict(values), trial_id=run))

    def write_layout(self, layout: Layout) -> None:
        page = layout_pb2.Layout()
        for title, charts in layout.items():
            category = page.category.add(title=title)
            for name, tags in charts.items():
                category.chart.add(title=name).multiline.tag.extend(tags)
        value = Summary.Value(
            tag=metadata.CONFIG_SUMMARY_TAG,
            metadata=metadata.create_summary_metadata(),
            tensor=make_tensor_proto(page.SerializeToString(), "string"),
        )
        self._add(0, Summary(value=[value]))

    def _add(self, step: int, summary: Any) -> None:
        event = Event(wall_time=time.time(), step=step)
        event.summary.ParseFromString(summary.SerializeToString())
        self.add_event(event)
