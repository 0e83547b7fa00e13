import sys
import weakref

from finitewatch.agent.steps.frame_variables import variables_of


class Value:
    pass


def test_the_dict_from_locals_stays_as_the_job_left_it():
    rate, gone = 0.1, 2
    settings = locals()
    settings["added"] = 3
    rate, later = 0.2, 4
    del gone
    found = variables_of(sys._getframe())
    assert (found["rate"], found["later"], "gone" in found) == (rate, later, False)
    assert settings == {"rate": 0.1, "gone": 2, "added": 3}


def test_a_frame_keeps_no_value_alive_after_it_was_read():
    plain, shared = Value(), Value()

    def is_shared():
        return shared is not None

    references = [weakref.ref(plain), weakref.ref(shared)]
    assert {"plain", "shared"} <= variables_of(sys._getframe()).keys()
    plain = shared = None
    assert ([each() for each in references], is_shared()) == ([None, None], False)
