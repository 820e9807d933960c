from harness.report.progress import Display


def test_the_line_has_the_current_multiplier_and_the_mean_reward():
    lines = []
    display = Display(write=lines.append)
    for step, (reward, multiplier) in enumerate([(1.0, 0.0), (3.0, 4.0)], start=1):
        display.step(step, 2, {"seconds": 1, "responses": 8, "reward": reward, "lambda": multiplier})
    assert "reward 2.000  lambda 4.00" in lines[-1]


def test_rl_with_no_reference_and_no_cost_shows_its_reward_and_not_its_loss():
    lines = []
    Display(write=lines.append).step(1, 1, {"seconds": 1, "responses": 8, "reward": 1.5, "loss": 0.25})
    assert "reward 1.500" in lines[-1] and "loss" not in lines[-1]
