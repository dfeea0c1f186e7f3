"""What the Rust code logs reaches `logging`."""

import logging
import threading

import pytest

import warpring

VERBOSE = """
import logging, threading
logging.basicConfig(level=logging.DEBUG, format="%(name)s %(levelname)s %(message)s")
"""


def test_a_record_arrives_with_its_level_and_text(ring, caplog):
    with caplog.at_level(logging.DEBUG, "warpring"):
        ring()
    attached = [record for record in caplog.records if "attached to" in record.getMessage()]
    assert [(record.name, record.levelname) for record in attached] == [("warpring", "DEBUG")] * 2
    assert all("ring0" in record.getMessage() for record in attached)


def test_a_thread_s_records_arrive_even_if_the_program_ends_first(peer):
    code = VERBOSE + "threading.Thread(target=lambda: (time.sleep(0.2), warpring.Consumer.create('r').close())).start()"
    assert "warpring DEBUG attached to" in peer(code).finish()


def test_nothing_is_printed_unless_it_is_asked_for(peer):
    assert peer("warpring.Consumer.create('r').close()").finish() == ""


def test_a_main_thread_that_runs_no_python_keeps_only_so_many_records(caplog):
    thread = threading.Thread(target=lambda: [warpring.Consumer.create(f"r{n}").close() for n in range(600)])
    with caplog.at_level(logging.DEBUG, "warpring"):
        thread.start()
        thread.join()
        warpring.Consumer.create("last").close()
    assert 500 < len(caplog.records) < 600
    assert "last" in caplog.records[-1].getMessage()


def test_an_interrupt_in_a_handler_reaches_the_program(caplog, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(caplog.handler, "emit", interrupt)
    with caplog.at_level(logging.DEBUG, "warpring"), pytest.raises(KeyboardInterrupt):
        warpring.Consumer.create("r").close()
