from keysieve.cli.main import app

app(prog_name="keysieve")
