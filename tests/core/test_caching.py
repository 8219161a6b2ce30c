import threading
from concurrent.futures import ThreadPoolExecutor

from pumice.core.caching import cached_property


def test_two_threads_compute_one_property_of_two_objects_at_once():
    both = threading.Barrier(2, timeout=20)

    class Meeting:
        @cached_property
        def place(self):
            return both.wait()

    meetings = Meeting(), Meeting()
    with ThreadPoolExecutor(2) as pool:
        places = list(pool.map(lambda x: x.place, meetings))
    assert sorted(places) == [0, 1] and [x.place for x in meetings] == places
