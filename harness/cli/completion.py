"""The `completion` command. Typer's own completion cannot complete a path or a value after KEY=."""

from collections.abc import Iterator
from enum import EnumType, StrEnum
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from typer import Argument, Context, Option

from harness.cli.keys import flags_of, keys_of

# Each script asks for the words that fit. The answer's first line says whether paths fit too, which the shell finds.
SCRIPTS = {
    "bash": r"""
_scorewright() {
    local words word=$2 found
    # Not COMP_WORDS, which is split at each =.
    read -a words <<< "${COMP_LINE:0:COMP_POINT}."
    words[-1]=${words[-1]%.}
    mapfile -t found < <(scorewright completion bash --complete -- "${words[@]:1}" 2> /dev/null)
    COMPREPLY=("${found[@]:1}")
    # Bash replaces only the part after the last =.
    COMPREPLY=("${COMPREPLY[@]#"${words[-1]%"$word"}"}")
    if [[ ${found[0]} == paths && ${#COMPREPLY[@]} == 0 ]]; then
        compopt -o default
    elif [[ ${found[0]} == paths ]] && mapfile -t found < <(compgen -f -- "$word") && (( ${#found[@]} )); then
        compopt -o filenames
        COMPREPLY+=("${found[@]}")
    elif [[ ${COMPREPLY[0]} == *= ]]; then
        compopt -o nospace
    fi
}
complete -F _scorewright scorewright
""",
    "zsh": r"""
_scorewright() {
    local -a found
    found=("${(@f)$(scorewright completion zsh --complete -- "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2> /dev/null)}")
    compadd -Q -S '' -- ${(M)found[2,-1]:#*=}
    compadd -Q -- ${found[2,-1]:#*=}
    if [[ $found[1] == paths ]]; then
        compset -P 1 '*='
        _files
    fi
    (( compstate[nmatches] ))
}
compdef _scorewright scorewright
""",
    "fish": r"""
function __scorewright_complete
    set -l word (commandline -ct)
    set -l found (scorewright completion fish --complete -- (commandline -opc)[2..] "$word" 2> /dev/null)
    string join \n -- $found[2..]
    if test "$found[1]" = paths
        # With a command that does not exist, fish completes paths, also after KEY=.
        complete -C "__scorewright_paths $word"
    end
end
complete -c scorewright -f -a '(__scorewright_complete)'
""",
}


class Shell(StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"


def completion(
    context: Context,
    shell: Annotated[Shell, Argument(metavar="SHELL", help="bash, zsh or fish.")],
    words: Annotated[list[str] | None, Argument(hidden=True)] = None,
    completes: Annotated[bool, Option("--complete", hidden=True)] = False,
) -> None:
    """Print the script that makes Tab complete commands, flags, recipes and keys.

    Add this line to ~/.bashrc:  eval "$(scorewright completion bash)"

    To ~/.zshrc, after compinit:  eval "$(scorewright completion zsh)"

    To ~/.config/fish/config.fish:  scorewright completion fish | source
    """
    if not completes:
        print(SCRIPTS[shell].strip())
        return
    *before, word = words or [""]
    candidates, takes_paths = _candidates(context.find_root().command, before, word)
    print(
        "paths" if takes_paths else "words", *sorted({each for each in candidates if each.startswith(word)}), sep="\n"
    )


def _candidates(command: Any, before: list[str], word: str) -> tuple[list[str], bool]:
    """Returns the words that may follow those `before`, and whether a path may."""
    while before and before[0] in getattr(command, "commands", ()):
        command, before = command.commands[before[0]], before[1:]
    flags, position, awaited = flags_of(command), 0, None
    for each in before:
        position += not (awaited or each.startswith("-"))
        awaited = flags[each] if not awaited and each in flags and not flags[each].is_flag else None
    flag, equals, value = word.partition("=")
    if awaited:
        return _values_of(awaited, command, word)
    if equals and flag in flags:
        values, takes_paths = _values_of(flags[flag], command, value)
        return [f"{flag}={each}" for each in values], takes_paths
    if word.startswith("-"):
        return ["--help", *(flag for flag, option in flags.items() if not option.hidden)], False
    if hasattr(command, "commands"):
        return [name for name, each in command.commands.items() if not (each.hidden or before)], False
    arguments = [each for each in command.params if each.param_type_name == "argument" and not each.hidden]
    if position >= len(arguments) and not any(each.nargs < 0 for each in arguments):
        return [], False
    return _values_of(arguments[min(position, len(arguments) - 1)], command, word)


def _values_of(parameter: Any, command: Any, word: str) -> tuple[list[str], bool]:
    metavar = parameter.metavar or ""
    if choices := list(_literals(get_type_hints(command.callback)[parameter.name])):
        return choices, False
    if "--recipe" in parameter.opts:
        from harness.host.paths import RECIPES

        return [path.stem for path in RECIPES.glob("*.yaml")], True
    takes_only_keys = metavar.startswith("KEY=")
    if not (takes_only_keys or (word and parameter.nargs < 0)):  # at first, keys would bury the models' folders
        return [], metavar not in ("N", "X", "N,N", "NAME")
    key, equals, _ = word.partition("=")
    if not equals:
        return [f"{each}=" for each in keys_of(command.name)], not takes_only_keys
    from core.recipe.schema import Recipe

    section, _, name = key.partition(".")
    field = getattr(Recipe.model_fields.get(section), "annotation", None)
    values = list(_literals(field.model_fields[name].annotation)) if field and name in field.model_fields else []
    return [f"{key}={each}" for each in values], not values


def _literals(annotation: Any) -> Iterator[str]:
    if annotation is bool:
        yield from ("true", "false")
    elif isinstance(annotation, EnumType):
        yield from annotation.__members__
    elif get_origin(annotation) is Literal:
        yield from map(str, get_args(annotation))
    else:
        for each in get_args(annotation):
            yield from _literals(each)
