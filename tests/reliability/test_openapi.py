from tests.reliability.fuzzing import fuzz


def test_no_request_that_the_spec_suggests_is_a_server_error(tmp_path):
    finished, log = fuzz(tmp_path, examples=8, seed=1, phases="examples,fuzzing")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Traceback" not in log
