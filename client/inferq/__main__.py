from inferq.cli.app import main

main()
