(* One pinpitch line on a Logix controller. Have Rockwell's Modbus TCP client add-on instruction
   read 42 holding registers from address 0 of the line's unit, every 100 ms, into Regs. Set
   LineCode to the line's code. Both numbers are in lines.json in pinpitch's data directory.

   Have a second transaction, enabled by Alive, write RunningReg to holding register 102 (counted
   from 0) every 1000 ms. The controller's address must be in modbus.write_addresses of the plant
   file. Set Stopped only while the conveyor's drive is off. ChainOk is the interlock.

   Tags: Regs INT[42]; LastHeartbeat, RunningReg INT; LineCode, Code DINT; Silence FBD_TIMER;
         WearPercent, SectionPercent, CoveragePercent REAL;
         Stopped, Beat, Heard, Alive, ChainOk, Warning, WearKnown, SectionKnown BOOL. *)

IF S:FS THEN
    Heard := 0;
    LastHeartbeat := Regs[2];
END_IF;

Beat := Regs[2] <> LastHeartbeat;
LastHeartbeat := Regs[2];
Heard := Heard OR Beat;

Silence.PRE := 3000;
Silence.TimerEnable := NOT Beat;
TONR(Silence);
Code := Regs[40] * 65536 + Regs[41];
IF Regs[41] < 0 THEN
    Code := Code + 65536;
END_IF;
Alive := Heard AND NOT Silence.DN AND (Regs[0] = 1) AND (Regs[1] = -12345) AND (Code = LineCode);

(* Registers keep their last values when the connection is lost, so Alive guards them all. *)
ChainOk := Alive AND (Regs[20] = 1) AND (Regs[10] = 0);  (* permit, and not simulated *)
Warning := Alive AND (Regs[5] = 1);
WearKnown := Alive AND (Regs[8] <> -32768);
WearPercent := Regs[8] / 100.0;
SectionKnown := Alive AND (Regs[31] <> -32768);
SectionPercent := Regs[31] / 100.0;  (* the wear of the worst section *)
CoveragePercent := 0.0;  (* the share of the links that are measured; 0 while unknown *)
IF Alive AND (Regs[30] > 0) THEN
    CoveragePercent := Regs[30] / 100.0;
END_IF;

RunningReg := 1;
IF Stopped THEN
    RunningReg := 0;
END_IF;
