import threading
import weakref

from shotsmith.oracles.workers import Workers


def test_closed_workers_hold_nothing_of_their_work():
    def work(index):
        threads.add(threading.current_thread())

    threads, workers, held = set(), Workers(8), weakref.ref(work)
    workers.run_all(work, 40)
    del work
    workers.close()
    assert held() is None
    assert not any(thread.is_alive() for thread in threads)


def test_closing_does_not_wait_for_work_that_was_left_behind():
    release, finished, workers = threading.Event(), [], Workers(2)
    workers.run_all(lambda index: finished.append(release.wait(30)), 2, seconds=0.01)
    workers.close()
    assert not finished
    release.set()


def test_each_thread_closes_what_is_its_own():
    worked, ended = set(), []
    workers = Workers(4, at_end=lambda: ended.append(threading.current_thread()))
    workers.run_all(lambda index: worked.add(threading.current_thread()), 40)
    workers.close()
    assert len(set(ended)) == len(ended) == 4 and worked <= set(ended)
