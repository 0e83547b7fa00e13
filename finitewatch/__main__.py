from finitewatch.cli.app import main

main()
