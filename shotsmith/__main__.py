from shotsmith.cli.main import main

main()
