from orthokeep.cli import program

program()
