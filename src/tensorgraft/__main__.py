from tensorgraft.cli.main import main

main()
