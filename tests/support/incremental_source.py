"""A stream whose consumer learns each fact only from the batch of its instant, as on a topic with no lake."""

from dataclasses import replace

from replay.stream.source import LakeSource


class _SourceWithoutHistory(LakeSource):
    history = None

    def iter_items(self, selection, start, end, follow):
        for batch in super().iter_items(selection, start, end, follow):
            for time in sorted({*batch.times.tolist(), batch.until}):
                yield batch.slice_window(start, start := time)


def remove_history(stream):
    return replace(stream, source=_SourceWithoutHistory(**vars(stream.source)))
