import inspect
import textwrap

from tzoo.data.python_source import PythonSource


def test_it_holds_each_module_of_the_standard_library_once():
    text = "".join(PythonSource().streams()["train"].read())
    assert 5e6 < len(text) < 20e6 and text.count(inspect.getsource(textwrap)) == 1
    assert text.count("self.assertEqual(") < 100  # its tests hold tens of thousands
