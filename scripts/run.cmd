@echo off
rem Set everything up if needed, then run edge-smcsd. With no command among the arguments, chat.
setlocal
if not defined PYTHON call "%~dp0setup\find-python.cmd"
"%PYTHON%" "%~dp0setup\launch.py" run %*
exit /b %errorlevel%
