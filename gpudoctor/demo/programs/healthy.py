"""Nothing is wrong."""

from gpudoctor.demo.programs.loop import train

train()
