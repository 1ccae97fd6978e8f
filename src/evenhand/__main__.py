from evenhand.cli.app import run

run()
