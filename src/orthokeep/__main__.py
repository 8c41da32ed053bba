from orthokeep.cli import main

main()
