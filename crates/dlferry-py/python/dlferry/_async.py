"""`Session.run_async`, which runs a model on a thread of the event loop's default executor.

The time that the run waits for a thread counts towards its timeout. Cancelling the task cancels a
child token, so the caller's token, which other runs may share, is not affected.
"""

import asyncio
import concurrent.futures
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ._errors import TimedOutError
from ._native import CancelToken, Session


async def run_async(
    session: Session,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, object],
    out: Mapping[str, object] | None,
    in_place: Mapping[str, str] | None,
    device: str | None,
    timeout: float | None,
    cancel: CancelToken | None,
    config: Mapping[str, str | int] | None,
    copy: bool | None,
) -> list[Any]:
    token = CancelToken() if cancel is None else cancel._create_child()
    queued_at = time.monotonic()
    # Cancelling this future succeeds only while the run is still waiting for a thread.
    queued: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run_session() -> list[Any]:
        if not queued.set_running_or_notify_cancel():
            return []
        remaining_seconds = None
        if timeout is not None:
            remaining_seconds = max(0.0, queued_at + timeout - time.monotonic())
        return session.run(
            output_names,
            input_feed,
            out=out,
            in_place=in_place,
            device=device,
            timeout=remaining_seconds,
            cancel=token,
            config=config,
            copy=copy,
        )

    run = asyncio.get_running_loop().run_in_executor(None, run_session)
    try:
        await asyncio.wait([run], timeout=timeout)
        if not run.done() and queued.cancel():
            raise TimedOutError(f"the run timed out after {timeout} s, waiting for a free thread")
        return await asyncio.shield(run)
    except asyncio.CancelledError:
        token.cancel()
        # The caller may reuse its arrays after this returns, so the run must have finished.
        if not queued.cancel():
            while not run.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([run])
            # Retrieving the exception prevents asyncio from logging it.
            if not run.cancelled():
                run.exception()
        raise
