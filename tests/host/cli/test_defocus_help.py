from host.cli.defocus import app


def test_every_command_has_an_example():
    for command in app.registered_commands:
        assert "Example" in command.callback.__doc__, command.callback.__name__
