from porting.cli import main

main(may_be_launched=True)
