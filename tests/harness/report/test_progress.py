from harness.report.progress import Display


def test_the_line_has_the_current_multiplier_and_the_mean_reward():
    lines = []
    display = Display(write=lines.append)
    for step, (reward, multiplier) in enumerate([(1.0, 0.0), (3.0, 4.0)], start=1):
        display.step(step, 2, {"seconds": 1, "responses": 8, "reward": reward, "lambda": multiplier})
    assert "reward 2.000  lambda 4.00" in lines[-1]
