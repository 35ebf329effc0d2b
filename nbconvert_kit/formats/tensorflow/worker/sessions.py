"""Runs a Plan: through TensorFlow's C library if it is there, and otherwise through the Python package."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from nbconvert_kit.core import progress
from nbconvert_kit.core.profiling import median_seconds
from nbconvert_kit.core.specs import Array, Feeds
from nbconvert_kit.formats.tensorflow.plan import Plan
from nbconvert_kit.formats.tensorflow.worker import c_library
from nbconvert_kit.formats.tensorflow.worker.session import Session

c_library.library()  # loads while the user's process still prepares the first call


def run(plan: Plan, calls: Sequence[Feeds], fetches: Sequence[str]) -> list[list[Array]]:
    results: list[list[Array]] = []
    with _opened(plan, threads=0) as session:
        for feeds in progress.each(calls):
            if results and plan.reset:
                session.run(plan.reset.feeds, targets=plan.reset.targets)
            results.append(session.run(feeds, fetches))
    return results


def latency(plan: Plan, feeds: Feeds, fetches: Sequence[str]) -> float:
    with _opened(plan, threads=1) as session:
        return median_seconds(lambda: session.run(feeds, fetches))


@contextmanager
def _opened(plan: Plan, threads: int) -> Iterator[Session]:
    with ExitStack() as cleanup:
        session: Session
        library = c_library.library()
        if library:
            session = c_library.LibrarySession(library, plan, threads, cleanup)
        else:
            from nbconvert_kit.formats.tensorflow.worker.python_package import PackageSession

            session = PackageSession(plan, threads, cleanup)
        for setup in plan.setups:
            session.run(setup.feeds, targets=setup.targets)
        yield session
